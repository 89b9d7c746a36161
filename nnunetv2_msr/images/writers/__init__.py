"""Writers of the formats that name and color a mask's structures."""
