"""Each collector measures one thing, and fills one section of the Report. Private, and free of Lightning."""
