"""`Loader`, and what fits it to each training framework. Importing this loads no framework."""
