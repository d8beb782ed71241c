"""TFLite: turning what the converter refuses into what it takes."""
