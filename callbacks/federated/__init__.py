"""The ``FederatedRounds`` callback and its parts.

A *client* is a party that has training rows of its own. In each *round*, the clients train the adapter and send the
result, their *upload*, to the *server*, which is rank 0. The server's *aggregator* combines the uploads into the
*global model*. :mod:`lightning_lora.federated.arrays` describes the tensors that they exchange.
"""
