_target_: kvlab.interventions.source.report.Report
view: null  # null is the view that the reporter was trained under, or open
limit: null
