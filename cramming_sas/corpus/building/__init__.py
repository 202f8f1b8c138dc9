"""Turning documents into token shards."""
