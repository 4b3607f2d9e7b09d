"""The files of `optimize`: users' checkouts, private clones and the copies that tries work in."""
