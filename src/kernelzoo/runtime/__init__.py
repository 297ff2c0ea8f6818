"""What all op families share: device facts, checks, plans, the launcher and device functions."""
