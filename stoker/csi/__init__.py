"""The CSI node plugin, which is the keeper of every mount on a node."""
