"""One job over many stores, each analysed apart: `each`."""
