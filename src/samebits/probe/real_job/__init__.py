"""The probe under `samebits run`. It records, and neither provokes, hides nor guards anything."""
