"""The named stages of the pipeline, a file each."""
