"""Stories that hold the words asked for."""
