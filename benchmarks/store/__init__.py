"""An S3-compatible store of generated objects that answers late, and counts what it is asked."""
