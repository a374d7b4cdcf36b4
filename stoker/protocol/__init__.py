"""What crosses a process boundary: messages, their channel, configuration and cache file names."""
