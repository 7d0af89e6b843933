"""Writes the linked graph as protobuf messages: the SavedModel, and a GraphDef for each device."""
