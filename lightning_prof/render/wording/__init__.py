"""A report in words: the phrases that the console, the HTML page and the trackers share."""
