"""How the plugin, which imports no torch, tells benchmark processes where its measurements are."""

JOURNAL_VARIABLE = "KERNELZOO_JOURNAL"
