"""Methods for a function of one matrix variable's spectrum."""
