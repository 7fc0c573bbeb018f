"""Federated rounds between a coordinator and sites on machines of their own, whatever carries their messages.

A *site* is a federated client that runs its own program, on its own files. The *coordinator* is the server. It sends
each site *requests*, which hold a round's number and weights, and never any options, paths or code.
"""
