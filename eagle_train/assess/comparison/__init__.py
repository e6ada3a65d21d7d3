"""Several drafts on the same replies: their figures, their differences, and the page that shows them."""
