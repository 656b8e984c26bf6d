"""Where will this job finish soonest?"""
