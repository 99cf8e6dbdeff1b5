"""What `megatron_bridge.py --tiny` needs: a tiny MIMO model, and a way to import Bridge without a GPU."""
