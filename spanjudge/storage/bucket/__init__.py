"""A backup in an S3 bucket: objects that never change, and one manifest that says which of them make up the backup."""
