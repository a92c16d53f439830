"""The figures of an analysed network, and expectations on them."""
