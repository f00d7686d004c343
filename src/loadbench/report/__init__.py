"""Every sentence, snippet, chart and renderer."""
