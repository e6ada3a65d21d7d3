"""One file for each public function."""
