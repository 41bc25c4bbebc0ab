"""The parts of the C printer, whose aim is code that a person could have written."""
