"""The resources users write, and the few values every layer shares. Importing the package loads nothing."""
