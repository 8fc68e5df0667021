"""From files to batches: downloads, named data sets, directory layouts, class tables, decoding and splits."""
