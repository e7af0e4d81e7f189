"""The compiled CPU kernel, whose source is in the folder `native`."""
