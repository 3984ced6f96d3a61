"""What each page shows. A function fills the template of its name; keyword arguments are its query."""

from conveyor_pg.dashboard._pages import activity, controls, groups, job, lists, overview

PAGES = [
    *overview.PAGES,
    *activity.PAGES,
    *lists.PAGES,
    *job.PAGES,
    *controls.PAGES,
    *groups.PAGES,
]
