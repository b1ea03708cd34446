"""The main job as a user does it: a real image, a real registry and a real S3 server."""
