"""The flow model, to which every file and Python program compiles."""
