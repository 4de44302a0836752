"""The constants of the per-bar scale. Each changes forecasts; bench/seasonality.py scores a change."""

from dualcast.validated import Count, NonNegative, Positive, Validated


class SeasonalityConfig(Validated):
    context: Count = 4096
    """The most prices that are read: 52 opens of five-minute bars, which give the open's size to a tenth."""
    daily_context: Count = 2048  # With events: 32 quarters' earnings. Twice as many gain next to nothing.

    # Priors. Figures are from US, Chinese and Hong Kong shares to mid-2024, Chinese 15-minute bars and coins.
    rest_america: NonNegative = 0.02
    """The variance of a weekend's day, in sessions. A holiday has twice that."""
    rest_asia: NonNegative = 0.15  # Asia wakes to America's Friday.
    rest_elsewhere: NonNegative = 0.07  # Between the two, for want of data.
    longest_halt: Count = 16  # In sessions. Variance grows in step with a halt up to here, and hardly after.
    night: NonNegative = 0.3  # Of a session's variance: 0.27 in New York and about 0.35 in Shanghai.
    lunch: NonNegative = 0.3  # A minute of Shanghai's lunch break, in minutes of quiet trading.
    opening: tuple[NonNegative, Positive] = (150.0, 3.0)
    """Variance t minutes after Shanghai's open is close to 1 + 150 / (3 + t)."""
    weekend: Positive = 0.9  # Coins' moves on Saturdays and Sundays, beside other days'.
    shortest_night: Count = (
        180  # Minutes. Lunch breaks are shorter, and nights between extended hours longer.
    )

    # A series' own profile. Each trust is the number of returns that count as much as the prior.
    local_bars: Count = 48  # The fewest in local volatility. The loss is level from 16 to 168.
    clip: Positive = 4.0  # Times a slot's mean: one crash must not widen its time of day for weeks.
    smooth_minutes: Positive = 30.0  # Wider gains nothing, and blurs the hours at which other markets open.
    trust_smooth: Positive = 50.0  # For neighbouring slots together. The loss is level from 20 to 100.
    trust_slot: Positive = 150.0  # For one slot against its neighbours: lower follows noise.
    trust_edge: Positive = 4.0  # For opens and closes. Level up to 16, and low as markets differ most there.
    evident: NonNegative = (
        2.5  # Standard errors beyond which a slot is believed, as at a daily release of news.
    )
    fewest_bars: Count = 12  # The mean size of fewer returns is too rough to judge a slot or an event by.

    # Events, from US shares' earnings and the Federal Reserve's meetings.
    earnings: Positive = 4.0
    """An earnings day's move in ordinary days'. The mean is 3.3, but an uncertain size needs wider bands."""
    other_event: Positive = 1.15  # That of the day of a meeting.
    trust_event: Positive = 12.0  # In events. Level from 6 to 20; with fewer, the 80% band covers too little.
    event_clip: Positive = 4.0  # Times what earlier events led to expect: one shock must not widen years.
    recent_days: Count = 60
    long_days: Count = 1000  # With `recent_days`, the spans of volatility that foretold events' sizes best.
    anchor: NonNegative = 0.6
    """An earnings move follows long-run volatility to this power, and recent volatility for the rest."""
    reversion_days: Positive = 60.0  # Recent volatility says less of a distant event. Level from 30 to 100.
    aftermath_days: tuple[NonNegative, ...] = (0.0, 1.0, 2.0, 3.0, 5.0)
    aftermath_shares: tuple[Positive, ...] = (0.62, 1.0, 1.085, 1.115, 1.135)
    """Sessions since earnings, and the variance added by then as a share of the first day's. 0: the open."""

    def __post_init__(self) -> None:
        days = self.aftermath_days
        if not days or len(days) != len(self.aftermath_shares) or list(days) != sorted(set(days)):
            raise ValueError("aftermath_days must rise, and have one of aftermath_shares each")
