from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0004_named_snapshots"),
    ]

    operations = [
        migrations.AddField(
            model_name="imagejob",
            name="contexts",
            field=models.ManyToManyField(related_name="builds", to="sandboxes.upload"),
        ),
        migrations.AddField(
            model_name="imagejob",
            name="has_steps_left",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="imagejob",
            name="kind",
            field=models.CharField(blank=True, max_length=8),
        ),
        migrations.AddField(
            model_name="imagejob",
            name="recipe",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="imagejob",
            name="step",
            field=models.IntegerField(default=0),
        ),
        migrations.AddField(
            model_name="upload",
            name="key",
            field=models.CharField(blank=True, max_length=130),
        ),
    ]
