"""A policy in the place of the retries of a client of botocore or boto3."""

from holdoff import extras

with extras.required("botocore"):
    from holdoff.adapters.botocore.installing import install

__all__ = ["install"]
