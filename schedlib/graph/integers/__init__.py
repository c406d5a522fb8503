"""What the importers, the quantizer and the integer form share."""
