"""What a lead needs in order to decide: figures beside baselines, a verdict, and the page that shows them."""
