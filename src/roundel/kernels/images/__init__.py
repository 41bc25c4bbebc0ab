"""Windows that slide over images, which convolutions use too; pooling and resizing."""
