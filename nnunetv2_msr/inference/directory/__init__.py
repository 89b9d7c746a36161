"""The input and output directories of `Predictor.predict_folder`: discovery, naming, records and safe writing."""
