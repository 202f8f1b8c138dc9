"""Reading token shards during training."""
