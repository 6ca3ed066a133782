"""Custom stimulus designs: parsed values → conditions → validation → scenes."""
