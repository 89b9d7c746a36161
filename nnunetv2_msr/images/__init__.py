"""Finding, reading, orienting and writing scans."""
