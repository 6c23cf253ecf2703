"""What is computed from a Report: findings, merged ranks and comparisons. Private, and free of torch."""
