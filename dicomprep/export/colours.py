"""The colours of classes, in pictures and previews."""

#: Red, green and blue. They stand out on grey, and the first six stay apart for most colour-blind eyes.
PALETTE = [
    (255, 176, 0),
    (40, 190, 255),
    (255, 80, 140),
    (0, 220, 160),
    (170, 130, 255),
    (255, 250, 110),
    (255, 110, 40),
    (170, 230, 60),
]
