"""Turn the field's file formats into stores that the fast route reads."""
