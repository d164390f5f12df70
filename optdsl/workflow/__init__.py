"""The job around a solve."""
