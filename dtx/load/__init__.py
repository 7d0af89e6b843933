"""From a SavedModel or a GraphDef to the IR."""
