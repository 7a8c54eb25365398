"""From a spreadsheet to kernels, with the layout and range of every tensor."""
