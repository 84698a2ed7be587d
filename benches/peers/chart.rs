//! Draws each goal as a bar: to the left of the line it is met, and to the right it is missed by that factor.

use crate::report::{Judged, quantile};

const ROW: usize = 24;
const LINE: f64 = 560.0;
const PER_DOUBLING: f64 = 45.0;

pub fn draw(goals: &[Judged]) -> String {
    let (height, x) = (ROW * (goals.len() + 2), |factor: f64| LINE + PER_DOUBLING * factor.clamp(0.125, 64.0).log2());
    let mut parts = vec![format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="{0}" y="16" text-anchor="end">goal met</text><text x="{1}" y="16">goal missed, by this factor</text>"#,
        LINE - 8.0,
        LINE + 8.0
    )];
    for (row, Judged { what, rounds }) in goals.iter().enumerate() {
        let [median, least, most] = [0.5, 0.0, 1.0].map(|share| quantile(rounds, share));
        let (top, colour) = (ROW * (row + 1) + 6, if median <= 1.0 { "#2a7ab0" } else { "#d9772b" });
        let (left, width, middle, base) = (x(median).min(LINE), (x(median) - LINE).abs(), top + 8, top + 13);
        let (label, from, to) = (what.replace('`', "").replace('&', "&amp;").replace('<', "&lt;"), x(least), x(most));
        let factor = if median > 1.0 { format!("{median:.1}") } else { String::new() };
        parts.push(format!(
            r#"<text x="8" y="{base}">{label}</text><rect x="{left:.0}" y="{top}" width="{width:.0}" height="16" fill="{colour}"/>
<path d="M{from:.0} {middle}H{to:.0}" stroke="black"/><text x="{:.0}" y="{base}">{factor}</text>"#,
            to + 6.0
        ));
    }
    parts.push(format!(r#"<path d="M{LINE} 4V{}" stroke="black"/></svg>"#, height - 8));
    parts.join("\n") + "\n"
}
