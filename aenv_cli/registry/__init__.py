"""Where layers come from and go to: OCI images and snapshot stores."""
