"""Compiles models ahead of time into packages, and builds the C library that runs them."""
