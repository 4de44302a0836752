"""The bundled facts about locales are Babel's."""

import pytest
from babel import Locale
from babel.core import get_global
from babel.numbers import get_territory_currencies
from exchange_calendars import calendar_utils

from dualcast.data.locales import locale_table
from dualcast.data.read import dates


@pytest.mark.parametrize("language", locale_table("dates"))
def test_every_month_has_its_names(language):
    for context in "format", "stand-alone":
        for width in "wide", "abbreviated":
            for month, name in Locale(language).months[context][width].items():
                words = set(dates._words(dates._tidy(name).casefold().strip("."))) - dates._FILLERS
                assert words <= set(locale_table("dates")[language][month].split())


def test_every_exchange_has_its_currency():
    countries = get_global("zone_territories")
    zones = {str(own.tz) for own in calendar_utils._default_calendar_factories.values()} & countries.keys()
    assert locale_table("currencies") == {
        zone: get_territory_currencies(countries[zone])[0] for zone in zones
    }
