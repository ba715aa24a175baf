"""gpt-oss's format, in which a reply is a series of messages, each on a channel or to a recipient."""
