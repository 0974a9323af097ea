"""What the adapter needs under torch.compile and torch.func. Importing it does not import Dynamo."""
