"""Readers of other products' flow files.

Each reader compiles a file to native steps. The steps keep the line numbers of the user's file, for errors.
"""
